"""The Triton kernel cuts a decode into segments, at lengths that few interpreted cases reach."""

import pytest

from kernproof._harness.check import replay
from kernproof._harness.session import Examiner, Limits
from kernproof._harness.spec import parse_line
from kernproof._harness.subjects import backend_subject


@pytest.fixture(scope="module")
def examiner():
    with Examiner(backend_subject("triton"), Limits()) as opened:
        yield opened


@pytest.mark.parametrize(
    "settings",
    [
        "B=1,L=257,D=8,values=edges",
        "B=1,L=4161,D=8,values=edges,stale=nan",
        "B=1,L=700,D=8,window=4096,values=pairs,mask=none",
        "B=1,L=4400,D=8,window=4096,values=edges,unused=wild",
        "B=4,L=520,D=8,lengths=empty,values=shifted,then=alone",
        "B=1,L=270,D=260,values=needles,out.layout=strided",
        "B=2,L=300,D=8,values=nonfinite",
    ],
)
def test_segments_add_up(examiner, settings):
    row = replay(examiner, parse_line(f"paged_attention:H=1,group=3,size=16,dtype=f32,{settings}"))
    assert (row.status, row.failure) == ("pass", None)

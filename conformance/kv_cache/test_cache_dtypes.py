"""Cache dtype names, and the quantization configs that choose one."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kernproof.reference.kv_cache import (
    STR_DTYPE_TO_TORCH_DTYPE,
    get_kv_cache_quant_algo_string,
    get_kv_cache_torch_dtype,
    is_quantized_kv_cache,
    kv_cache_dtype_str_to_dtype,
    kv_cache_uses_per_token_head_scales,
    resolve_kv_cache_dtype_string,
)

pytestmark = pytest.mark.filterwarnings("error")

# Names, their storage, whether they count as quantized, and whether they have per-token-head scales.
ROWS = [
    ("float float32", torch.float32, False, False),
    ("half float16", torch.float16, False, False),
    ("bfloat16", torch.bfloat16, False, False),
    ("int8", torch.int8, False, False),
    ("int8_per_token_head", torch.int8, True, True),
    ("fp8_per_token_head int4_per_token_head", torch.uint8, True, True),
    ("fp8_inc", torch.float8_e4m3fn, True, False),
    ("fp8 fp8_e4m3 fp8_e5m2 fp8_ds_mla nvfp4 nvfp4_4over6 nvfp4_ds_mla", torch.uint8, True, False),
    ("turboquant_k8v4 turboquant_4bit_nc turboquant_k3v4_nc turboquant_3bit_nc", torch.uint8, False, False),
]
FACTS = {name: facts for names, *facts in ROWS for name in names.split()}
TAKE_A_NAME = [
    get_kv_cache_torch_dtype,
    is_quantized_kv_cache,
    kv_cache_dtype_str_to_dtype,
    kv_cache_uses_per_token_head_scales,
    resolve_kv_cache_dtype_string,
]
STATIC_FP8 = {"dynamic": False, "num_bits": 8, "type": "float"}
SETTINGS = [
    ("fp8", "fp8_e4m3"),
    ("nvfp4", "nvfp4"),
    (STATIC_FP8, "fp8_e4m3"),
    ({"num_bits": 4, "type": "float", "group_size": 16}, "nvfp4"),
    ({"dynamic": True, "num_bits": 4, "type": "float"}, "nvfp4"),
    (None, None),
]


def model_with(quantization_config):
    return SimpleNamespace(hf_config=SimpleNamespace(quantization_config=quantization_config))


def test_the_table_holds_exactly_the_listed_names():
    assert {name: facts[0] for name, facts in FACTS.items()} == STR_DTYPE_TO_TORCH_DTYPE


@pytest.mark.parametrize("name", FACTS)
def test_a_name_means_the_same_in_any_spelling(name):
    dtype, quantized, per_token_head = FACTS[name]
    for spelled in (name, name.upper(), f" {name.title()}\n"):
        assert get_kv_cache_torch_dtype(spelled, torch.float64) == dtype
        assert get_kv_cache_torch_dtype("auto", spelled) == dtype
        assert kv_cache_dtype_str_to_dtype(spelled, SimpleNamespace(dtype=torch.float64)) == dtype
        assert is_quantized_kv_cache(spelled) is quantized
        assert kv_cache_uses_per_token_head_scales(spelled) is per_token_head
        assert resolve_kv_cache_dtype_string(spelled, None) == name


def test_auto_is_the_models_dtype():
    assert get_kv_cache_torch_dtype("auto", torch.bfloat16) == torch.bfloat16
    assert get_kv_cache_torch_dtype(torch.float32, torch.bfloat16) == torch.float32
    assert kv_cache_dtype_str_to_dtype("AUTO", SimpleNamespace(dtype=torch.bfloat16)) == torch.bfloat16
    assert kv_cache_dtype_str_to_dtype("auto", None) == torch.float16
    assert not is_quantized_kv_cache("auto")
    for missing in (None, "auto"):
        with pytest.raises(ValueError, match="the model's dtype"):
            get_kv_cache_torch_dtype("auto", missing)


@pytest.mark.parametrize("function", TAKE_A_NAME)
@pytest.mark.parametrize("name", ["fp8_e4m4", "", None, 8])
def test_an_unknown_name_lists_the_known_ones(function, name):
    with pytest.raises(ValueError, match="unknown dtype") as error:
        function(name)
    assert set(str(error.value).split("are ")[1].split(", ")) == {"auto", *FACTS}


@settings(derandomize=True, deadline=None)
@given(
    st.sampled_from(SETTINGS),
    st.sampled_from(["kv_cache_scheme", "kv_cache_quant_algo"]),
    st.sampled_from(["modelopt", "modelopt_fp4"]),
    st.sampled_from(["flat", "nested", "all nested", "beside"]),
    st.randoms(),
)
def test_a_config_reads_the_same_flat_or_nested_in_any_case(setting, key, method, shape, random):
    def recased(value):
        if isinstance(value, dict):
            return {recased(name): recased(entry) for name, entry in value.items()}
        return random.choice([str.lower, str.upper, str.title])(value) if isinstance(value, str) else value

    written, expected = setting
    config = {
        "flat": {"quant_method": method, key: written},
        "nested": {"quant_method": method, "quantization": {key: written}},
        "all nested": {"quantization": {"quant_method": method, key: written}},
        "beside": {"quant_method": method, key: written, "quantization": {"quant_algo": "FP8", key: None}},
    }[shape]
    assert get_kv_cache_quant_algo_string(recased(config)) == expected
    assert resolve_kv_cache_dtype_string("auto", model_with(recased(config))) == (expected or "auto")
    assert resolve_kv_cache_dtype_string("half", model_with(config)) == "half"


def test_a_scheme_beats_an_algorithm_and_the_nested_level_beats_the_top():
    config = {"quant_method": "modelopt", "kv_cache_scheme": "fp8"}
    assert get_kv_cache_quant_algo_string(config | {"quantization": {"kv_cache_quant_algo": "nvfp4"}}) == "fp8_e4m3"
    assert get_kv_cache_quant_algo_string(config | {"quantization": {"kv_cache_scheme": "nvfp4"}}) == "nvfp4"


@pytest.mark.parametrize("method", [{}, {"quant_method": None}, {"quant_method": "awq"}, {"quant_method": 1}])
def test_another_tools_config_says_nothing(method):
    assert get_kv_cache_quant_algo_string(method | {"kv_cache_quant_algo": "FP8"}) is None


@pytest.mark.parametrize(
    "setting", ["int8", 8, ["fp8"], STATIC_FP8 | {"dynamic": True}, STATIC_FP8 | {"type": "int"}, {"num_bits": 4}]
)
def test_an_unknown_setting_is_auto_with_a_warning(setting):
    with pytest.warns(UserWarning, match="known: fp8, nvfp4"):
        assert get_kv_cache_quant_algo_string({"quant_method": "modelopt", "kv_cache_scheme": setting}) == "auto"


def test_a_config_may_be_an_object_or_missing():
    config = SimpleNamespace(to_dict=lambda: {"quant_method": "modelopt", "kv_cache_scheme": STATIC_FP8})
    assert resolve_kv_cache_dtype_string("auto", model_with(config)) == "fp8_e4m3"
    for model in (None, SimpleNamespace(), SimpleNamespace(hf_config=object()), model_with(None)):
        assert resolve_kv_cache_dtype_string("auto", model) == "auto"


@pytest.mark.parametrize("config", ["config.json", {"quant_method": "modelopt", "quantization": "fp8"}])
def test_what_is_no_config_is_refused(config):
    with pytest.raises(TypeError, match="must be a dict, got str"):
        get_kv_cache_quant_algo_string(config)

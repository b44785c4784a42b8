// A page that is opened from disk may not fetch its JSON files, so it reads them from one script instead.
if (location.protocol === "file:") {
  document.write('<script src="files.js"></script>');
  $.ajaxTransport("+json", (request) => ({
    send(headers, complete) {
      const text = FILES[decodeURIComponent(request.url.split("?")[0])];
      setTimeout(() => (text === undefined ? complete(404, "error") : complete(200, "success", { text })));
    },
    abort() {},
  }));
}

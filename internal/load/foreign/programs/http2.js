// POSTs with Node's http2. A session is kept until it closes, which a GOAWAY makes it do.
const fs = require("node:fs");
const http2 = require("node:http2");

require("./loops.js").run((url, certFile) => {
  const ca = fs.readFileSync(certFile);
  let session;
  return () =>
    new Promise((resolve, reject) => {
      if (!session || session.closed || session.destroyed) {
        session = http2.connect(url.origin, { ca });
        session.on("error", () => {}); // its streams report the error too
      }
      const stream = session.request({ ":method": "POST", ":path": url.pathname });
      let status;
      stream.on("response", (headers) => (status = headers[":status"]));
      stream.on("error", reject);
      stream.on("close", () => {
        if (status < 300 && stream.rstCode === http2.constants.NGHTTP2_NO_ERROR) resolve();
        else reject(new Error(`closed with code ${stream.rstCode} and status ${status}`));
      });
      stream.resume();
      stream.end('{"item":"tea"}');
    });
});

// Unary calls with @grpc/grpc-js. Turning its retries off also turns off those of calls that never left.
const grpc = require("@grpc/grpc-js");

const order = Buffer.from("\x0a\x03tea"); // PlaceRequest{item: "tea"}
const bytes = (message) => message;

require("./loops.js").run((url) => {
  const client = new grpc.Client(`ipv4:${url.host}`, grpc.credentials.createInsecure(), {
    "grpc.enable_retries": 0,
    "grpc.enable_http_proxy": 0,
    "grpc.use_local_subchannel_pool": 1, // or all clients would share one connection
  });
  return () =>
    new Promise((resolve, reject) => {
      client.makeUnaryRequest(url.pathname, bytes, bytes, order, (err) => (err ? reject(err) : resolve()));
    });
});

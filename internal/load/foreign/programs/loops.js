// The part that the Node programs share. See ../doc.go for their arguments, input and output.
const readline = require("node:readline");
const { setTimeout: sleep } = require("node:timers/promises");

const [url, certFile, connections, callers, thinkMs, timeoutMs] = process.argv.slice(2);

function inTime(request) {
  return new Promise((resolve, reject) => {
    const timer = setTimeout(() => reject(new Error("no answer in time")), Number(timeoutMs));
    request.then(resolve, reject).finally(() => clearTimeout(timer));
  });
}

// run drives the loops. newClient returns a function that makes one request, and rejects if it fails.
async function run(newClient) {
  const clients = Array.from({ length: Number(connections) }, () => newClient(new URL(url), certFile));
  let calling = false;
  let loops = [];

  async function loop(call) {
    while (calling) {
      try {
        await inTime(call());
        console.log("ok");
      } catch (err) {
        console.log("failed", err.message.split("\n")[0]);
        await sleep(10); // about a request's time, or a client that fails at once would inflate the count
      }
      if (Number(thinkMs) > 0) await sleep(Math.random() * Number(thinkMs));
    }
  }

  for await (const line of readline.createInterface({ input: process.stdin })) {
    if (line === "call" && !calling) {
      calling = true;
      loops = clients.flatMap((call) => Array.from({ length: Number(callers) }, () => loop(call)));
    } else if (line === "pause") {
      calling = false;
      await Promise.all(loops);
      console.log("paused");
    }
  }
  process.exit();
}

module.exports = { run };

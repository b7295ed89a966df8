const { execSync, fork, spawnSync } = require("child_process");
const { Worker, isMainThread, parentPort } = require("worker_threads");

if (!isMainThread) {
  parentPort.postMessage(execSync("echo from a thread").toString().trim());
} else if (process.send) {
  process.send("from a child", () => process.disconnect());
} else {
  console.log(spawnSync("sh", ["-c", "exit 3"]).status, spawnSync("no-such-command").error.code);
  fork(__filename).on("message", (message) => {
    console.log(message);
    new Worker(__filename).on("message", (text) => console.log(`worker: ${text}`));
  });
}

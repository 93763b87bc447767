// Calls the Evolver client's own functions. It prints what each phase saw, and reads a line between them.
const load = (name) => require(`@evomap/evolver/src/gep/${name}`);
const privacy = load("privacyClient");
const say = (value) => process.stdout.write(`\nSAW ${JSON.stringify(value)}\n`);
const lines = require("readline").createInterface({ input: process.stdin })[Symbol.asyncIterator]();

async function main(text) {
  const { taskId } = await privacy.submitPrivacyTask({ title: "From Evolver" });
  const { blobId, key } = await privacy.uploadEncryptedBlob(text, { privacyTaskId: taskId });
  say({ taskId, key: key.toString("hex"), templates: await privacy.getToolTemplates() });
  const { body, resultKey } = JSON.parse((await lines.next()).value);
  const params = privacy.parsePrivacyParams(body);
  const executed = await privacy.executeSealedTool({ toolId: params.toolId, blobId: params.blobIds[0] });
  const status = await privacy.getPrivacyStatus(taskId);
  const result = await privacy.getPrivacyResult(taskId, Buffer.from(resultKey, "hex"));
  say({ blobId, params, executed, status, resultHash: result.resultHash, plaintext: `${result.plaintext}` });
}

main(process.argv[2]).then(
  () => process.exit(0),
  (error) => (console.error(error.stack), process.exit(1)),
);

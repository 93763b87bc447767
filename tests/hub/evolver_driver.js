// Calls the Evolver client's own functions, and prints what each returned.
const load = (name) => require(`@evomap/evolver/src/gep/${name}`);
const hub = load("a2aProtocol");
const tasks = load("taskReceiver");

async function main([gene, capsule]) {
  const seen = { hello: await hub.sendHelloToHub(), heartbeat: await hub.sendHeartbeat() };
  const message = hub.buildPublishBundle({ gene: { ...gene, id: "g" }, capsule: { ...capsule, id: "c" } });
  const assetId = message.payload.assets[1].asset_id;
  seen.published = await hub.httpTransportSend(message);
  seen.fetched = await hub.httpTransportReceive({ signals: ["DiskFull"] });
  seen.tasks = (await tasks.fetchTasks()).tasks;
  const [first, second] = seen.tasks.map((task) => task.task_id);
  seen.claimed = await tasks.claimTask(first);
  seen.completed = await tasks.completeTask(first, assetId);
  seen.worked = await tasks.claimAndCompleteWorkerTask(second, assetId);
  await hub.sendHeartbeat();
  while (!hub.getHubEvents().length) await new Promise((resolve) => setTimeout(resolve, 20));
  seen.events = hub.consumeHubEvents();
  process.stdout.write(`\n${JSON.stringify(seen)}\n`, () => process.exit(0));
}

main(JSON.parse(process.argv[2])).catch((error) => {
  console.error(error.stack);
  process.exit(1);
});

// An unpaired node: caller.cjs DHT KEY CAPS [TOPIC]. Says hello to KEY, and prints the first frame's type.
const Hyperswarm = require('hyperswarm')
const [dht, key, caps, topic] = process.argv.slice(2)
const swarm = new Hyperswarm({ bootstrap: [dht] })
const node = swarm.keyPair.publicKey.toString('hex', 0, 8)
// One ending emits several events, and only the first counts.
const { promise, resolve: finish } = Promise.withResolvers()
promise.then(outcome => process.stdout.write(outcome, process.exit))

swarm.on('connection', connection => {
  connection.write(JSON.stringify({ type: 'hello', v: 4, min: 3, max: 4, node, caps: caps.split(',') }) + '\n')
  connection.on('data', data => data.toString().trim() && finish(JSON.parse(data).type))
  for (const ending of ['end', 'error', 'close']) connection.on(ending, () => finish('refused'))
})
const discoveryKey = topic && require('node:crypto').createHash('sha256').update(topic).digest()
Promise.resolve(topic && swarm.join(discoveryKey, { client: false }).flushed()).then(() =>
  swarm.joinPeer(Buffer.from(key, 'hex'))
)

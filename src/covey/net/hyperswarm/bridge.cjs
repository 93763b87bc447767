// Carries Hyperswarm connections over stdin and stdout. messages.py describes the messages.
// The node decides whom to dial and when; this process ends when its stdin does.
'use strict'

const { createRequire } = require('node:module')

const [START, POLICY, DIAL, LOOK_UP, OPENED, FOUND, REFUSED, ONLINE, FAULT, DATA, CREDIT, CLOSE] =
  Array(12).keys()
const HEADER_BYTES = 9
const WINDOW = 1024 * 1024
const NOT_INSTALLED = 3
const MOST_FOUND = 256

const streams = new Map()
let swarm, topic, announcement
let policy = { allowed: new Set(), open: false }
let lastStream = 0

function writeFrame (kind, stream, body = Buffer.alloc(0)) {
  const header = Buffer.alloc(HEADER_BYTES, kind)
  header.writeUInt32BE(stream, 1)
  header.writeUInt32BE(body.length, 5)
  process.stdout.write(Buffer.concat([header, body]))
}

function writeJsonFrame (kind, stream, value) {
  writeFrame(kind, stream, Buffer.from(JSON.stringify(value)))
}

function loadPackages () {
  try {
    const beside = createRequire(require.resolve('hyperswarm'))
    if (beside('./package.json').version.startsWith('4.')) return [beside('./'), beside('hyperdht')]
  } catch (error) {
    if (error.code !== 'MODULE_NOT_FOUND') throw error
  }
  process.exit(NOT_INSTALLED)
}

function start (settings) {
  const [Hyperswarm, DHT] = loadPackages()
  topic = Buffer.from(settings.discovery_key, 'hex')
  swarm = new Hyperswarm({
    dht: new DHT({ bootstrap: settings.bootstrap ?? undefined, host: settings.host }),
    seed: Buffer.from(settings.seed, 'hex'),
    firewall: key => !(policy.open || policy.allowed.has(key.toString('hex'))),
    maxPeers: 256,
    maxParallel: 16
  })
  swarm.on('connection', relayConnection)
  swarm.on('ban', peer => {
    // Hyperswarm would ban that key permanently, although it may be paired later.
    const key = peer.publicKey.toString('hex')
    swarm.peers.delete(key)
    writeJsonFrame(REFUSED, 0, key)
  })
  watchNetwork()
}

async function watchNetwork () {
  const { dht } = swarm
  await swarm.listen()
  let wasOnline
  while (!swarm.destroyed) {
    const isOnline = dht.online && dht.toArray({ limit: 1 }).length > 0
    if (isOnline !== wasOnline) writeJsonFrame(ONLINE, 0, isOnline)
    if (isOnline && wasOnline === false) {
      swarm.server.refresh()
      announcement?.refresh().catch(ignore)
    }
    if (!isOnline) await dht.findNode(swarm.keyPair.publicKey).finished().catch(ignore)
    wasOnline = isOnline
    await new Promise(resolve => setTimeout(resolve, 2000))
  }
}

function setPolicy ({ allowed, open, announce }) {
  policy = { allowed: new Set(allowed), open }
  if (announce) {
    announcement ??= swarm.join(topic, { server: true, client: false })
  } else {
    announcement?.destroy().catch(ignore)
    announcement = undefined
  }
}

function dial (key) {
  // Leaving at once makes it a single attempt, and Hyperswarm still settles two that cross.
  swarm.joinPeer(Buffer.from(key, 'hex'))
  swarm.leavePeer(Buffer.from(key, 'hex'))
}

async function lookUp () {
  const keys = new Set()
  try {
    for await (const { peers } of swarm.dht.lookup(topic)) {
      for (const peer of peers) keys.add(peer.publicKey.toString('hex'))
    }
  } catch {} // the DHT is out of reach, which watchNetwork reports
  writeJsonFrame(FOUND, 0, [...keys].slice(0, MOST_FOUND))
}

function relayConnection (connection) {
  const id = ++lastStream
  const stream = { connection, unread: 0, written: 0 }
  streams.set(id, stream)
  writeJsonFrame(OPENED, id, { key: connection.remotePublicKey.toString('hex'), dialled: connection.isInitiator })
  connection.on('data', data => {
    if (data.length) writeFrame(DATA, id, data)
    if ((stream.unread += data.length) >= WINDOW) connection.pause()
  })
  connection.on('drain', () => giveCredit(id, stream))
  connection.on('end', () => connection.destroy())
  connection.on('error', ignore)
  connection.on('close', () => {
    streams.delete(id)
    writeFrame(CLOSE, id)
  })
}

function giveCredit (id, stream) {
  if (stream.written < WINDOW / 4) return
  writeJsonFrame(CREDIT, id, stream.written)
  stream.written = 0
}

function closeConnection (connection) {
  const destroy = () => connection.destroy()
  connection.end().once('finish', () => connection.flush().then(destroy, destroy))
  setTimeout(destroy, 500)
}

function handleFrame (kind, id, body) {
  const stream = streams.get(id)
  if (kind === START) start(JSON.parse(body))
  else if (kind === POLICY) setPolicy(JSON.parse(body))
  else if (kind === DIAL) dial(JSON.parse(body))
  else if (kind === LOOK_UP) lookUp()
  else if (stream === undefined) return
  else if (kind === CLOSE) closeConnection(stream.connection)
  else if (kind === CREDIT) {
    if ((stream.unread -= JSON.parse(body)) < WINDOW) stream.connection.resume()
  } else if (kind === DATA) {
    stream.written += body.length
    if (stream.connection.write(body)) giveCredit(id, stream)
  }
}

function stop () {
  setTimeout(process.exit, 500)
  Promise.resolve(swarm?.destroy()).finally(process.exit)
}

function ignore () {}

let header = null
process.stdin.on('readable', () => {
  while ((header ??= process.stdin.read(HEADER_BYTES))?.length === HEADER_BYTES) {
    const size = header.readUInt32BE(5)
    const body = size ? process.stdin.read(size) : Buffer.alloc(0)
    if (body?.length !== size) return
    handleFrame(header[0], header.readUInt32BE(1), body)
    header = null
  }
})
process.stdin.on('end', stop)
process.stdout.on('error', stop)
process.on('uncaughtException', error => {
  console.error(error)
  writeJsonFrame(FAULT, 0, String(error.message).split('\n')[0])
  process.stdout.write('', () => process.exit(1))
})

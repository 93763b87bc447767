// P2PA has no setting for its DHT. Preloaded, this puts TEST_DHT in place of HyperDHT's public nodes.
const beside = require('node:module').createRequire(process.argv[1])
beside('hyperdht/lib/constants').BOOTSTRAP_NODES.splice(0, Infinity, process.env.TEST_DHT)

// testnet.cjs [HOST]: a DHT of ten nodes (with three, most connections hang), on loopback by default.
// Prints its address, and ends when stdin does.
require('hyperdht/testnet')(10, { host: process.argv[2] }).then(({ bootstrap: [{ host, port }] }) =>
  console.log(`${host}:${port}`)
)
process.stdin.on('end', process.exit).resume()

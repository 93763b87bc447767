"""The hub's side of sealed compute: ciphertext storage, work division and billing."""

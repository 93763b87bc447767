"""A page that encrypts with WebCrypto. The client serves it, as a hub-served page could read the keys."""

"""HTTP route handlers. `server.routes` lists the modules that are served."""

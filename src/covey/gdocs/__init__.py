"""Google Docs integration: agents publish reports to a document, and users write directives in it."""

"""The hub API's requests and replies. Unknown fields are ignored, and null counts as absent."""

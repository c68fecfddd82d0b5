"""Policy models and the wrappers that compose them. The `*config` and `schema` modules need no torch."""

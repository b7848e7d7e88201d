"""The graph compiler: a small IR, the passes that rewrite it, and its lowering to one program."""

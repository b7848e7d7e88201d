"""How groups of nodes are lowered to one step. The passes decide which groups to form."""

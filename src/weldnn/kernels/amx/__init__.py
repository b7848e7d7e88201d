"""Products on AMX, Intel's matrix unit, whose operands must be rows at one pitch."""

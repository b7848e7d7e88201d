"""The operations of the IR. Each knows its shapes, its definition and how to emit its steps."""

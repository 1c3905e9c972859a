"""The engine: values, handles, op declarations, placement and dispatch. It knows no particular op."""

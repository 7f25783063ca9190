"""Model code that tasks share: loading, packing, precision and generation."""

"""The VQA students: their networks, how they are trained, and how an exported one is asked."""

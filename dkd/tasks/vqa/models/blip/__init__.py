"""BLIP (Li et al. 2022): its layers on packed tokens, and the student that inherits them."""

"""Files: reading users' text, and writing dkd's own whole or not at all."""

"""Coverage-guided fuzzing of the parsers, with atheris. Nothing in it touches a network."""

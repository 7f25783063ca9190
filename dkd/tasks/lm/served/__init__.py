"""A teacher behind an OpenAI-compatible server, which `teacher.url` names."""

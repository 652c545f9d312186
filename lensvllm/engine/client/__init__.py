"""The user's side of an engine. Each kind of engine has a folder of its own here."""

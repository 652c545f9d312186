"""Reading rows from each kind of file or table that holds prompts."""

"""`cityahead sink`: copies topics into tables, exactly once."""

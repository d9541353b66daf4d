"""Everything that is stored or that passes between processes."""

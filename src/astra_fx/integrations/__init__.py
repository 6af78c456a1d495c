"""Everything that imports the Hugging Face libraries."""

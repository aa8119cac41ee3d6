"""The one write path: grouping, the writer, and the files that describe the data. See docs/format.md."""

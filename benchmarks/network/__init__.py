"""Jobs on workers behind slow links, with their data on an object store."""

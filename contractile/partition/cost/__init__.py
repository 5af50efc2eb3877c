"""The models of time, memory and traffic that the search consults."""

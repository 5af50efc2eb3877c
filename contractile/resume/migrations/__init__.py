"""Taking up the work that earlier formats of the resume record describe."""

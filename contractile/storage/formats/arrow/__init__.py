"""Tables in Parquet and Arrow files, read through pyarrow."""

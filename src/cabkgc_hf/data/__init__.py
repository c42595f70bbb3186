"""Loading of files, benchmarks and tables into train, validation and test tables of triples."""

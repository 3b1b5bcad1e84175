"""Tables as a job's input and output. What needs Arrow is imported only when it is used."""

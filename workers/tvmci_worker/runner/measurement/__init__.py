"""The timing methods: the latency of one program, and the paired measurement of a comparison's two sides."""

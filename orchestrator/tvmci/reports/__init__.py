"""Renders runs, alerts and diagnoses: as typed documents, JSON, JUnit XML, Markdown and terminal text.

`documents` and `diagnosis_documents` define the public JSON. The functions here return text or write to the
file that they are given, so the caller decides where a report goes.
"""

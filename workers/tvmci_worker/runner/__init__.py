"""Runs tasks inside a sandbox. It is the only part of tvmci that imports TVM.

A toolchain's interpreter loads it by path, so it supports Python 3.10 and imports only what TVM depends on.
"""

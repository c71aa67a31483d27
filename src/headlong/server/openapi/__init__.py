"""The OpenAPI description. Routes read their bodies field by field, and a test holds these shapes to what they take.

A shape gives types. Ranges that depend on the model or the options, and rules between fields, show only in refusals.
"""

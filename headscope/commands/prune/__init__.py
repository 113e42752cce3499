"""Which heads can go, and how is the rest mended?"""

"""The mathematics of sampling from a flow-matching policy: noise, ODE solvers and guidance.

Flow time t runs from 1, where x is noise, to 0, where x is a chunk of actions. Importing this
package does not import torch, so simulator workers and a robot's client can use it.
"""

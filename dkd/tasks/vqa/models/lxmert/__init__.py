"""LXMERT (Tan and Bansal 2019): its layers on packed tokens, and the network that is made of them."""

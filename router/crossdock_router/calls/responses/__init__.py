"""The Responses API as chat, and stored responses. Calls and job lines share them."""

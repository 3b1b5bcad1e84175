"""Pure translators between Anthropic's Messages API and chat."""

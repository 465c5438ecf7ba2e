from typing import final

@final
class ShortReceive: ...

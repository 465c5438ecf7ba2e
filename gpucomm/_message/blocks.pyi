from typing import final

@final
class Argument: ...

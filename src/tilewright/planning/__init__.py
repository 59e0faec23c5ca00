"""Pure functions that decide what to launch. Nothing here touches a GPU or imports Triton."""

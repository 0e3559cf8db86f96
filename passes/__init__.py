"""The IR, its analyses, its rewrites and its lowering. Nothing here touches a file."""

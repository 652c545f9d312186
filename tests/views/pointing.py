"""Real clicks on the panels of ``cases.by_hand``, which has 3 layers and 4 experts."""


def click_cell(panel, row, column, columns=4):
    area = panel.locator("[data-grid]")
    box = area.bounding_box()
    area.click(
        position={
            "x": (column + 0.5) * box["width"] / columns,
            "y": (row + 0.5) * box["height"] / 3,
        }
    )


def coloured(root):
    return root.locator('[data-position][style*="background"]')

from django.db import models


class Charge(models.Model):
    name = models.TextField()
